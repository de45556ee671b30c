name: CI

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: ${{ github.event_name == 'pull_request' }}

jobs:
  test:
    runs-on: ubuntu-24.04
    # Debian as root, where .ci/run can install the programs that the tests need.
    container:
      image: python:3.11-bookworm
      options: --init --shm-size=1g
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - name: Let git read a checkout that belongs to the runner's user
        run: git config --global --add safe.directory "$GITHUB_WORKSPACE"
      - run: bash .ci/run
