name: Newest upstream
on:
  schedule:
    - cron: "17 4 * * 1"
  workflow_dispatch:

jobs:
  newest:
    runs-on: ubuntu-latest
    container: python:3.12
    timeout-minutes: 60
    steps:
      - uses: actions/checkout@v4
        with:
          fetch-depth: 0 # One test runs the code of an earlier release.
      - run: apt-get update -qq && apt-get install -qq -y --no-install-recommends openmpi-bin
      - run: make newest
