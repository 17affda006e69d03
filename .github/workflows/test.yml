name: Test

on:
  push:
    branches: [main]
  pull_request:

permissions:
  contents: read

concurrency:
  group: ${{ github.workflow }}-${{ github.ref }}
  cancel-in-progress: true

jobs:
  test:
    runs-on: ubuntu-latest
    # The tests take Debian's packages, and Ubuntu's Chromium is a snap.
    container:
      image: rust:1.95-trixie
      options: --init --shm-size=1g
    timeout-minutes: 90
    steps:
      - uses: actions/checkout@v4
      - run: scripts/test
      - name: Check the dependencies' advisories
        run: .tools/bin/cargo-deny check advisories
