# Checks the PTX and the bindings for the CI scripts.

# Runs scripts/generate, and fails if that changes a file.
regenerate() {
    cp scripts/generated.sha256 "$scratch"
    install_debian libclang-14-dev
    env -u CARGO_TARGET_DIR scripts/generate
    if ! diff "$scratch/generated.sha256" scripts/generated.sha256; then
        echo "the files above were out of date: run scripts/generate" >&2
        return 1
    fi
}
