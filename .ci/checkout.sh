# Moves a CI script to a copy of the checkout, which stays in one place and keeps its build products.
#
# Cargo judges a source by its time alone. It would rebuild everything in a fresh clone, and with a
# shared target folder it would take another checkout's build for that of an older one. In the copy,
# a file gets a new time exactly when its contents change, so neither can happen.

export CARGO_TARGET_DIR=$TIERCE_TOOLS/target

# Updates the copy, and makes it the current folder. Other runs wait until this script ends.
enter_copy() {
    local copy=$TIERCE_TOOLS/checkout
    exec 9>"$copy.lock"
    if ! flock -n 9; then
        echo "waiting for another run that uses $copy"
        flock 9
    fi

    install_debian rsync
    # The copy holds no ignored file, as a fresh clone would not.
    rsync --recursive --links --perms --checksum --delete --delete-excluded \
        --exclude=/.git --filter='dir-merge,s- .gitignore' ./ "$copy"
    # Git's commands then work in the copy too.
    echo "gitdir: $(git rev-parse --absolute-git-dir)" >"$copy/.git"
    cd "$copy"
    echo "working in $copy"

    # The fuzz targets are a workspace of their own, and should get the same dependencies as ours.
    cp Cargo.lock fuzz/Cargo.lock

    # Cargo never removes what older compilers and older dependencies have left.
    mkdir -p "$CARGO_TARGET_DIR"
    if [ "$(du -s -BG "$CARGO_TARGET_DIR" | cut -dG -f1)" -gt 20 ]; then
        rm -rf "$CARGO_TARGET_DIR"
    fi
}
