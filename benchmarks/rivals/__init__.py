"""The models that the default recipe's accuracy is compared with, each tuned on validation rows.

They read the Criteo file themselves, and share no code with clickmill's features or training.
"""
