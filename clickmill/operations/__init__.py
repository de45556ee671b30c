"""Running the pipeline: stages, jobs, the model registry, promotion, experiments and reports."""
