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

# Runs each of `steps`, even after a failure, and ends with a table. It fails if any step did.
run_steps() {
    local name status wall user system row
    local rows=() failed=()
    local TIMEFORMAT='%0R %0U %0S'
    for name in "${steps[@]}"; do
        echo "=== $name"
        # Inside an `if` or before `||`, bash would ignore `set -e` all through the step.
        set +e
        { time run_step "$name" 2>&3; } 3>&2 2>"$scratch/time"
        status=$?
        set -e
        read -r wall user system < <(tail -1 "$scratch/time")
        printf -v row '%-16s %5d s %5d s of CPU' "$name" "$wall" $((user + system))
        if [ $status != 0 ]; then
            row+="  FAILED"
            failed+=("$name")
        fi
        echo "=== $row"
        rows+=("$row")
    done

    echo
    printf '%s\n' "${rows[@]}"
    printf '%-16s %5d s\n' total $SECONDS
    if [ ${#failed[@]} != 0 ]; then
        echo "failed: ${failed[*]}" >&2
        return 1
    fi
}
