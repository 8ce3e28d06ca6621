#!/bin/sh
# Installs whichever of Chromium, Graphviz and Node the tests need and the machine lacks.
set -eu

has() { command -v "$1" >/dev/null 2>&1; }

missing=""
has "${CHROMIUM:-chromium}" || has chromium-browser || has google-chrome || missing="chromium"
has dot || missing="$missing graphviz"
has npm || missing="$missing npm"

if [ -n "$missing" ]; then
  echo "Installing: $missing"
  as_root=""
  [ "$(id -u)" = 0 ] || as_root="sudo"
  if has apt-get; then
    $as_root apt-get update -qq
    $as_root env DEBIAN_FRONTEND=noninteractive \
      apt-get install -qq -y --no-install-recommends $missing fonts-dejavu-core
  elif has dnf; then
    $as_root dnf install -y $missing
  elif has brew; then
    brew install $missing
  else
    echo "Found no apt-get, dnf or brew. Install these yourself, then try again: $missing" >&2
    exit 1
  fi
fi

if ! node -e 'process.exit(parseInt(process.versions.node) >= 20 ? 0 : 1)'; then
  echo "The TypeScript tests need Node 20 or later, not $(node --version): see nodejs.org." >&2
  exit 1
fi
