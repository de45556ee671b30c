"""The statistics of scores: AUC, log loss and calibration, and two models' paired differences."""
