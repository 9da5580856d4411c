# Builds and tests the wheel for the CI scripts.

# Builds the wheel in $scratch, once in a run, with the command that the Rust tests use.
build_wheel() {
    if [ ! -d "$scratch/wheel" ]; then
        cargo test --locked --workspace --no-run --quiet
        TIERCE_BUILT_COMMAND=$CARGO_TARGET_DIR/debug/tierce \
            unoptimised python3 -m pip wheel -q --no-deps -w "$scratch/new-wheel" ./python
        mv "$scratch/new-wheel" "$scratch/wheel"
    fi
}

# Runs a command that builds the wheel. Optimising the wheel would take longer than all its tests.
unoptimised() {
    MATURIN_PEP517_ARGS="--profile dev" CARGO_PROFILE_DEV_OPT_LEVEL=0 "$@"
}

# Usage: test_backend OPTION...
# The options are those of scripts/test-python.
test_backend() {
    build_wheel
    # Tests spend part of their time waiting, so there is one more worker than there are cores.
    scripts/test-python --wheel "$scratch"/wheel/*.whl "$@" --numprocesses $(($(nproc) + 1))
}
