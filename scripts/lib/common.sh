# Shared by the scripts. All that they set up goes under .build/, and deleting that starts afresh.

ROOT=$(cd "$(dirname "${BASH_SOURCE[0]}")/../.." && pwd)
BUILD=$ROOT/.build

say() { echo "[jsk_dl_perception] $*" >&2; }
fail() { say "error: $*"; exit 1; }

# find_python X.Y: the path of that version, from PATH, pyenv, uv or micromamba.
find_python() {
  local version=$1 candidate
  for candidate in "python$version" python3 "${PYENV_ROOT:-$HOME/.pyenv}"/versions/"$version".*/bin/python \
    "$BUILD/python$version/bin/python"; do
    "$candidate" -c "import sys, ensurepip; assert '%d.%d' % sys.version_info[:2] == '$version'; print(sys.executable)" \
      2>/dev/null && return
  done
  if command -v uv >/dev/null; then
    uv python install "$version" >&2 && uv python find "$version" && return
  fi
  if command -v micromamba >/dev/null; then
    micromamba create -q -y -p "$BUILD/python$version" -c conda-forge "python=$version" >&2 &&
      echo "$BUILD/python$version/bin/python" && return
  fi
  fail "Python $version with its venv module is needed; install it (apt, pyenv or uv) and run this again"
}

# make_venv FOLDER PYTHON VENV_FLAGS EXTRAS [PIP_ARGUMENT...]: an environment with what the package needs, but not
# the package itself, so that an old copy can never hide the checkout. PYTHON is a path or a version.
make_venv() {
  local folder=$1 python=$2 flags=$3 extras=$4 stamp
  shift 4
  stamp=$({ echo "$folder $python $flags $extras $*"; cat "$ROOT/setup.py" "$ROOT"/scripts/lib/*.txt; } | sha256sum)
  [[ -x $folder/bin/python && $(cat "$folder/stamp" 2>/dev/null) == "$stamp" ]] && return
  [[ $python == /* ]] || python=$(find_python "$python") || exit 1
  say "installing Python packages into ${folder#"$ROOT"/}${extras:+ (extras: $extras)}"
  rm -rf "$folder"
  # shellcheck disable=SC2086
  "$python" -m venv $flags "$folder" >&2 || fail "cannot create a virtual environment; install python3-venv"
  pip_in "$folder" install 'setuptools<80'
  "$folder/bin/python" "$ROOT/scripts/lib/requirements.py" "$extras" >"$folder/requirements.txt"
  pip_in "$folder" install -r "$folder/requirements.txt" "$@"
  echo "$stamp" >"$folder/stamp"
}

numpy1_venv() { make_venv "$BUILD/venv-numpy1" 3.10 "" eval,text -r "$ROOT/scripts/lib/test.txt" 'numpy<2'; }
cuda12_venv() { make_venv "$BUILD/venv-cuda12" 3.12 "" cuda12 -r "$ROOT/scripts/lib/test.txt" numpy; }

# The environment of the tests of training, and of the linters, since mypy needs the types of every extra.
# The pin keeps the tests' short runs the same, and lets pip take a CPU build where its index has one.
train_venv() {
  make_venv "$BUILD/venv-train" 3.11 "" train,cluster,demo,text torch==2.13.0 \
    -r "$ROOT/scripts/lib/test.txt" -r "$ROOT/scripts/lib/lint.txt"
}

# pip_in FOLDER ARGUMENT...: quiet unless it fails. ROS's packages on PYTHONPATH must not count as installed.
pip_in() {
  local folder=$1
  shift
  env -u PYTHONPATH "$folder/bin/python" -m pip --disable-pip-version-check "$@" >"$folder/pip.log" 2>&1 ||
    { tail -n 20 "$folder/pip.log" >&2; fail "pip $1 failed; its output is in $folder/pip.log"; }
}

# The extra that suits this machine's NVIDIA driver, or nothing.
cuda_extra() {
  local driver capability
  if [[ -n ${JSK_DL_CUDA_EXTRA+set} ]]; then
    echo "$JSK_DL_CUDA_EXTRA"
  elif [[ -f /etc/nv_tegra_release ]]; then
    # Release 36 is JetPack 6. Earlier ones are too old for CuPy 14, and later ones take the ordinary CUDA 13.
    case $(head -n 1 /etc/nv_tegra_release) in *R36*) echo jetson ;; *R3[7-9]* | *R[4-9][0-9]*) echo cuda13 ;; esac
  elif IFS=', ' read -r driver capability < <(nvidia-smi --query-gpu=driver_version,compute_cap --format=csv,noheader \
    2>/dev/null) && [[ $driver$capability =~ ^[0-9.]+$ ]]; then
    if ((${driver%%.*} >= 580 && ${capability/./} >= 75)); then
      echo cuda13
    elif ((${driver%%.*} >= 525)); then
      echo cuda12
    fi
  fi
}

keep_dds_local() {
  export ROS_AUTOMATIC_DISCOVERY_RANGE=LOCALHOST
  [[ ${ROS_DISTRO:-} != humble ]] || export ROS_LOCALHOST_ONLY=1
}

# on_loopback COMMAND...: run it where DDS can reach no other machine.
on_loopback() {
  local isolate
  keep_dds_local
  for isolate in "unshare -n" "unshare -rn"; do
    if $isolate python3 "$ROOT/scripts/lib/loopback.py" true 2>/dev/null; then
      $isolate python3 "$ROOT/scripts/lib/loopback.py" "$@"
      return
    fi
  done
  "$@"
}
