version: 2

build:
  os: ubuntu-24.04
  tools:
    python: "3.11"

python:
  install:
    - requirements: docs/requirements.txt

sphinx:
  configuration: conf.py
  fail_on_warning: true
