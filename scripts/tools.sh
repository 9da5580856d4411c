# Installs what the tests need, outside the checkout. Scripts source this from the repository's root.
# Each function does nothing if its tool is already there.

TIERCE_TOOLS=$(realpath -m "${TIERCE_TOOLS:-$HOME/.cache/tierce-tools}")
export TIERCE_TOOLS
mkdir -p "$TIERCE_TOOLS"

# Usage: install_debian PACKAGE...
install_debian() {
    if [ "$(dpkg-query -W -f '${db:Status-Status}\n' "$@" 2>/dev/null | grep -cx installed)" != $# ]; then
        apt-get update -qq
        DEBIAN_FRONTEND=noninteractive apt-get install -y -qq --no-install-recommends "$@"
    fi
}

# Usage: install_conda FOLDER PACKAGE...
install_conda() {
    local folder=$TIERCE_TOOLS/$1
    shift
    # An interrupted installation leaves no list, and so starts again.
    if [ "$(cat "$folder/installed" 2>/dev/null)" != "$*" ]; then
        rm -rf "$folder"
        micromamba create -q -y -p "$folder" -c conda-forge "$@"
        echo "$*" >"$folder/installed"
    fi
}

# Usage: install_python FOLDER PIP_ARGUMENT...
install_python() {
    local folder=$TIERCE_TOOLS/$1
    shift
    [ -x "$folder/bin/pip" ] || python3 -m venv "$folder"
    # The tests import a small part of what is installed, so Python compiles only that, when they do.
    PIP_ROOT_USER_ACTION=ignore "$folder/bin/python" -m pip install -q --no-compile --no-cache-dir "$@"
}

# Usage: install_crate NAME VERSION
# It also puts the crate's command on the PATH.
install_crate() {
    local folder=$TIERCE_TOOLS/$1-$2
    if [ ! -x "$folder/bin/$1" ]; then
        # Optimising these tools would take longer than all their runs.
        env -u CARGO_TARGET_DIR CARGO_PROFILE_DEV_DEBUG=false \
            cargo install -q --debug --locked --root "$folder" "$1@$2" \
            --config 'profile.dev.package."*".opt-level=0'
    fi
    PATH=$folder/bin:$PATH
}

# Usage: install_jax
# Installs what the tests of tierce.Context need, with no PyTorch, in $TIERCE_TOOLS/jax.
install_jax() {
    install_python jax jax ml_dtypes mypy numpy pytest safetensors
}

# Usage: install_cross_rust
# Puts on the PATH a Rust that builds for both x86-64 and AArch64, with its C compiler for AArch64.
install_cross_rust() {
    install_conda cross-rust rust=1.94 rust-std-aarch64-unknown-linux-gnu=1.94 gcc_impl_linux-aarch64=14 \
        sysroot_linux-aarch64=2.28
    PATH=$TIERCE_TOOLS/cross-rust/bin:$PATH
}

# Usage: install_pytorch VERSION
# Installs PyTorch, and what the backend's tests need, in $TIERCE_TOOLS/torch-VERSION. The version is
# "newest" or like "2.11" for PyPI's CUDA build, and like "2.7-cpu" for conda-forge's CPU build.
install_pytorch() (
    local folder=torch-$1
    if [[ ! $1 =~ ^(newest|[0-9]+\.[0-9]+(-cpu)?)$ ]]; then
        echo "the version of PyTorch must be like newest, 2.11 or 2.7-cpu, not \"$1\"" >&2
        exit 2
    fi
    # CI installs in the background, and a step that needs the result waits here.
    exec 8>"$TIERCE_TOOLS/$folder.lock"
    flock 8

    # The package's "test" extra, less PyTorch, which pip must not replace with another version.
    local needs
    mapfile -t needs < <(sed -n 's/^test = \[\(.*\)\]$/\1/p' python/pyproject.toml | grep -o '"[^"]*"' |
        tr -d '"' | grep -v '^torch\b')
    case $1 in
    newest) install_python "$folder" --upgrade torch "${needs[@]}" ;;
    *-cpu)
        install_conda "$folder" "pytorch=${1%-cpu}.*=cpu_generic_py311*" pip
        install_python "$folder" "${needs[@]}"
        ;;
    *) install_python "$folder" "torch==$1.*" "${needs[@]}" ;;
    esac
)
