#!/bin/bash
# The flow as a job of its own, because preprocessing is too heavy for a login node.
#   sbatch flow.sbatch recipe.toml --workdir /shared/clickmill
# If Slurm kills or requeues it, the next run re-attaches to the training job or resumes it.
#SBATCH --job-name=clickmill-flow
#SBATCH --partition=cpu
#SBATCH --cpus-per-task=32
#SBATCH --mem=128G
#SBATCH --time=1-00:00:00

exec clickmill run "$@"
