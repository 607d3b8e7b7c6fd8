# Pushing a tag such as v0.3.0 publishes the wheel, the image and the chart, each signed with this workflow's identity.
name: release

on:
  push:
    tags: ["v[0-9]+.[0-9]+.[0-9]+"]

permissions:
  contents: read

env:
  TAG: ${{ github.ref_name }}
  REGISTRY: ghcr.io/${{ github.repository_owner }}

jobs:
  test:
    runs-on: ubuntu-24.04
    steps:
      - uses: actions/checkout@v4.2.2
        with: {persist-credentials: false}
      - run: .github/release check
      - run: make lint test

  image:
    needs: test
    strategy:
      matrix:
        runner: [ubuntu-24.04, ubuntu-24.04-arm]
    runs-on: ${{ matrix.runner }}
    permissions:
      contents: read
      packages: write
    steps:
      - uses: actions/checkout@v4.2.2
        with: {persist-credentials: false}
      - run: sudo apt-get update && sudo apt-get install --yes buildah
      - run: buildah login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$TOKEN"
        env:
          TOKEN: ${{ github.token }}
      - run: .github/release image

  publish:
    needs: image
    runs-on: ubuntu-24.04
    permissions:
      contents: write # the release
      packages: write
      id-token: write # for signing, which needs no stored key
    steps:
      - uses: actions/checkout@v4.2.2
        with: {persist-credentials: false}
      - uses: azure/setup-helm@v4.3.0
        with: {version: v4.2.0}
      - uses: sigstore/cosign-installer@v4.0.0
        with: {cosign-release: v3.0.4}
      - run: .github/release check
      - run: .github/release wheel
      - name: Log in, for buildah, helm and cosign alike
        run: docker login --username "$GITHUB_ACTOR" --password-stdin ghcr.io <<<"$TOKEN"
        env:
          TOKEN: ${{ github.token }}
      - run: .github/release index amd64 arm64
      - run: .github/release chart
      - run: .github/release sign
      - run: gh release create "$TAG" --verify-tag --notes-file dist/notes.md dist/*.whl dist/*.tgz dist/*.sigstore.json
        env:
          GH_TOKEN: ${{ github.token }}
