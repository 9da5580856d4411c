# The builds that the CI scripts share, in a target folder that outlives the checkout.

export CARGO_TARGET_DIR=$TIERCE_TOOLS/target
# Incremental state is of no use to a checkout in another folder, and writing it takes time.
export CARGO_INCREMENTAL=0

# Takes the target folder until this script ends, and makes Cargo rebuild whatever is out of date.
claim_target_folder() {
    exec 9>"$CARGO_TARGET_DIR.lock"
    if ! flock -n 9; then
        echo "waiting for another run that uses $CARGO_TARGET_DIR"
        flock 9
    fi
    mkdir -p "$CARGO_TARGET_DIR"
    # Cargo never removes what older compilers and older dependencies have left.
    if [ "$(du -s -BG "$CARGO_TARGET_DIR" | cut -dG -f1)" -gt 20 ]; then
        rm -rf "${CARGO_TARGET_DIR:?}"/*
    fi

    # Cargo judges a source by its time alone, and another checkout may have built here since this
    # one's files were written. So touch each file whose contents or place differ from the last run's.
    # The place matters because the tests have it compiled in.
    local last=$CARGO_TARGET_DIR/sources file
    git ls-files -z --cached --others --exclude-standard |
        while IFS= read -rd '' file; do
            if [ -f "$file" ]; then printf '%s\0' "$PWD/$file"; fi
        done | xargs -0 sha256sum -z | sort -z >"$scratch/sources"
    touch "$last"
    comm -z -23 "$scratch/sources" <(sort -z "$last") | cut -z -c 67- | xargs -0 -r touch
    cp "$scratch/sources" "$last"

    # The fuzz targets are a workspace of their own, and should get the same dependencies as ours.
    cp Cargo.lock fuzz/Cargo.lock
}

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
    scripts/test-python --wheel "$scratch"/wheel/*.whl "$@" --numprocesses 3
}
