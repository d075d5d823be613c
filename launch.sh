#!/usr/bin/env bash
# ./launch.sh                  set up .venv if needed, then run the demo
# ./launch.sh test [ARGS]      set up if needed, then run the tests
# ./launch.sh setup [EXTRA...] set up only. The extras are serve, deepspeed, and faiss-gpu or faiss-cpu; none needs a GPU here
# ./launch.sh COMMAND ...      `elip COMMAND ...`; prepare, train, eval and suite use every GPU
#
# PYTHON                       the interpreter for .venv (default: python3, or python3.15 if that is older)
# ELIP_PROCESSES               processes on each node, also on a CPU (default: one per GPU)
# ELIP_ZERO                    1 or 2: train with that stage of DeepSpeed's ZeRO
# ELIP_NODES, ELIP_NODE_RANK   the number of nodes, and this one's from 0 (default: srun's)
# MASTER_ADDR, MASTER_PORT     where node 0 listens (default: srun's first node, and a port from the job's id)
set -euo pipefail
root=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
venv=$root/.venv
python=$venv/bin/python

fail() {
  echo "error: $*" >&2
  exit 1
}

is_installed() { compgen -G "$venv/lib/python*/site-packages/${1//-/_}-*.dist-info" >/dev/null; }

# Prints an interpreter's version, such as 3.15. It fails if elip cannot run on that interpreter.
usable_version() {
  "$1" -c 'import sys; print("%d.%d" % sys.version_info[:2]); sys.exit(sys.version_info < (3, 15))' 2>/dev/null
}

# An update of the system may remove the interpreter behind .venv, or put another version in its place.
venv_is_usable() {
  local version
  version=$(usable_version "$python") && [[ -d $venv/lib/python$version && -x $venv/bin/pip ]] &&
    [[ -z ${PYTHON:-} || $(usable_version "$PYTHON") == "$version" ]]
}

make_venv() {
  local base candidates=(python3 python3.15)
  if [[ -n ${PYTHON:-} ]]; then candidates=("$PYTHON"); fi
  for base in "${candidates[@]}"; do
    usable_version "$base" >/dev/null || continue
    if [[ -e $venv ]]; then echo "Rebuilding $venv with $base, since it is incomplete or of another Python version." >&2; fi
    "$base" -m venv --clear "$venv" || fail "$base cannot make $venv. On Debian or Ubuntu, install its venv package."
    return
  done
  fail "elip needs Python 3.15 or newer (tried: ${candidates[*]}). Install it, or name it with PYTHON=/path/to/python."
}

set_up() {
  local faiss=faiss-cpu other=faiss-gpu deepspeed='' serve='' current=true extra
  local groups=(--group "$root/pyproject.toml:dev")
  if is_installed faiss-gpu; then faiss=faiss-gpu other=faiss-cpu; fi
  if is_installed deepspeed; then deepspeed=,deepspeed; fi
  if is_installed fastapi-offline; then serve=,serve; fi
  for extra in "$@"; do
    case $extra in
      deepspeed) deepspeed=,deepspeed ;;
      serve) serve=,serve extra=fastapi-offline ;;
      clients) groups+=(--group "$root/pyproject.toml:clients") extra=mteb ;;
      faiss-gpu) faiss=faiss-gpu other=faiss-cpu ;;
      faiss-cpu) faiss=faiss-cpu other=faiss-gpu ;;
      *) fail "unknown extra '$extra'. Use serve, deepspeed, faiss-gpu or faiss-cpu." ;;
    esac
    is_installed "$extra" || current=false
  done
  venv_is_usable || make_venv
  # The copy of pyproject.toml is made last, so an interrupted or outdated installation is redone.
  if $current && cmp -s "$root/pyproject.toml" "$venv/installed.toml"; then return; fi
  echo "Installing into $venv. The first time takes a few minutes." >&2
  # The two faiss packages overwrite each other's files.
  if is_installed $other; then "$python" -m pip uninstall --quiet --yes faiss-cpu faiss-gpu >&2; fi
  "$python" -m pip install --quiet --no-compile --editable "${root}[$faiss$deepspeed$serve]" "${groups[@]}" >&2 ||
    fail "the installation failed. If this machine is offline, run ./launch.sh setup $* on one that shares this folder."
  # pip would compile on one core. Some libraries ship files that are not meant to compile.
  "$python" -W ignore -m compileall -qq -j 0 "$venv/lib" "$root/elip" || true
  cp "$root/pyproject.toml" "$venv/installed.toml"
}

run_on_all_gpus() {
  local processes=${ELIP_PROCESSES:-1} nodes=${ELIP_NODES:-${SLURM_STEP_NUM_NODES:-1}}
  local node=${ELIP_NODE_RANK:-${SLURM_NODEID:-}} config=two_processes address=127.0.0.1 port cores
  if [[ " $* " == *" --help "* || " $* " == *" -h "* ]]; then exec "$venv/bin/elip" "$@"; fi
  # --device cpu or cuda:1 names one device, and so one process.
  if [[ -z ${ELIP_PROCESSES:-} && ! " $* " =~ \ --device[\ =](cpu|cuda:) ]] && command -v nvidia-smi >/dev/null; then
    processes=$("$python" -c 'import torch; print(max(1, torch.cuda.device_count()))')
  fi
  [[ $processes =~ ^[1-9][0-9]*$ && $nodes =~ ^[1-9][0-9]*$ ]] || fail "ELIP_PROCESSES and ELIP_NODES must be at least 1."
  if [[ -z ${ELIP_NODES:-} ]]; then
    if ((${SLURM_STEP_NUM_TASKS:-1} > nodes)) || [[ ${SLURM_JOB_NUM_NODES:-1} != 1 && -z ${SLURM_STEP_NUM_NODES:-} ]]; then
      fail "start one launcher on each node: srun --ntasks-per-node=1 ./launch.sh $1 ... (or set ELIP_NODES=1)"
    fi
  fi
  if [[ $1 == train && -n ${ELIP_ZERO:-} ]]; then
    [[ $ELIP_ZERO == [12] ]] || fail "ELIP_ZERO must be 1 or 2, not '$ELIP_ZERO'."
    set_up deepspeed
    config=zero$ELIP_ZERO
  elif ((processes * nodes == 1)); then
    exec "$venv/bin/elip" "$@"
  fi
  if ((nodes == 1)); then
    node=0
    port=$("$python" -c 'import socket; print(socket.create_server(("127.0.0.1", 0)).getsockname()[1])')
  else
    [[ $node =~ ^[0-9]+$ ]] && ((node < nodes)) || fail "set ELIP_NODE_RANK to this node's number, from 0 to $((nodes - 1))."
    [[ -n ${MASTER_ADDR:-}${SLURM_STEP_NODELIST:-} ]] || fail "set MASTER_ADDR to the address of node 0."
    address=${MASTER_ADDR:-$(scontrol show hostnames "$SLURM_STEP_NODELIST" | sed -n 1p)}
    port=${MASTER_PORT:-$((20000 + ${SLURM_JOB_ID:-9500} % 10000))}
    echo "Node $node of $nodes. All must run this command, and reach $address:$port, within 5 minutes." >&2
  fi
  cores=$(nproc 2>/dev/null || getconf _NPROCESSORS_ONLN)
  export OMP_NUM_THREADS=${OMP_NUM_THREADS:-$((cores > processes ? cores / processes : 1))}
  exec "$venv/bin/accelerate" launch --quiet --config_file "$root/configs/accelerate/$config.yaml" \
    --num_processes $((processes * nodes)) --num_machines "$nodes" --machine_rank "$node" --rdzv_conf timeout=300 \
    --main_process_ip "$address" --main_process_port "$port" --module elip "$@"
}

case ${1:-demo} in
  setup) set_up "${@:2}" ;;
  test) set_up deepspeed serve clients ;;
  serve) set_up serve ;;
  *) set_up ;;
esac
case ${1:-demo} in
  setup) ;;
  test) cd "$root" && OMP_NUM_THREADS=1 exec "$python" -m pytest --numprocesses 3 --dist loadfile "${@:2}" ;;
  prepare | train | eval | suite) run_on_all_gpus "$@" ;;
  *) exec "$venv/bin/elip" "${@:-demo}" ;;
esac
