# Builds the wheel and the source archive, and keeps them as an artifact. It publishes nothing.
name: Release

on:
  push:
    tags: ["v*"]
  workflow_dispatch:

permissions:
  contents: read

jobs:
  tests:
    uses: ./.github/workflows/tests.yml
  lint:
    uses: ./.github/workflows/lint.yml
  docs:
    uses: ./.github/workflows/docs.yml
  build:
    needs: [tests, lint, docs]
    runs-on: ubuntu-latest
    timeout-minutes: 20
    steps:
      - uses: actions/checkout@v4
        with:
          persist-credentials: false
      - uses: actions/setup-python@v5
        with:
          python-version: "3.12"
      - run: python -m pip install --constraint constraints.txt build hatchling
      - run: python -m build --no-isolation
      - name: Check that the tag is the version, and that the changelog dates it
        if: github.ref_type == 'tag'
        run: |
          version=${GITHUB_REF_NAME#v}
          ls "dist/thinkrl-$version.tar.gz"
          grep -E "^## $version \([0-9]{4}-[0-9]{2}-[0-9]{2}\)" CHANGELOG.md
      - run: .ci/try-install dist/*.whl
      - uses: actions/upload-artifact@v4
        with:
          name: dist
          path: dist
          if-no-files-found: error
