# Runs the steps of a CI script, and times them. A step is a function named step_NAME.

# A test that would be skipped for want of a tool fails instead.
export CI=1

# Steps run in subshells, and pass their results on through this folder.
scratch=$(mktemp -d)
trap 'rm -rf "$scratch"' EXIT

# Usage: choose_steps [NAME...]
# Narrows the array `steps` to those named, if any are.
choose_steps() {
    local name
    for name; do
        if [[ " ${steps[*]} " != *" $name "* ]]; then
            echo "there is no step \"$name\"; the steps are: ${steps[*]}" >&2
            exit 2
        fi
    done
    [ $# = 0 ] || steps=("$@")
}

run_step() (
    set -e
    # A process that outlived its step would otherwise keep the lock that checkout.sh takes.
    exec 3>&- 9>&-
    "step_$1"
)

# Usage: run_lane NAME...
# Runs each step, even after a failure, and leaves its row of the table in $scratch.
run_lane() {
    local name status wall user system row
    local TIMEFORMAT='%0R %0U %0S'
    for name; do
        echo "=== $name"
        # Inside an `if` or before `||`, bash would ignore `set -e` all through the step.
        set +e
        { time run_step "$name" 2>&3; } 3>&2 2>"$scratch/$name.time"
        status=$?
        set -e
        read -r wall user system < <(tail -1 "$scratch/$name.time")
        printf -v row '%-16s %5d s %5d s of CPU' "$name" "$wall" $((user + system))
        [ $status = 0 ] || row+="  FAILED"
        echo "=== $row"
        echo "$row" >"$scratch/$name.row"
    done
}

# Usage: run_side_by_side 'NAME...' 'NAME...'
# Runs two lanes of steps at once. The second one's output follows that of the first.
run_side_by_side() {
    run_lane $2 &>"$scratch/second-lane" &
    local second=$!
    run_lane $1
    wait $second
    cat "$scratch/second-lane"
}

# Prints the table of `steps`, and fails if any of them did.
report_steps() {
    local name failed=()
    echo
    for name in "${steps[@]}"; do
        cat "$scratch/$name.row"
        if grep -q FAILED "$scratch/$name.row"; then
            failed+=("$name")
        fi
    done
    printf '%-16s %5d s\n' total $SECONDS
    if [ ${#failed[@]} != 0 ]; then
        echo "failed: ${failed[*]}" >&2
        return 1
    fi
}
