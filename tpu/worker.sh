#!/usr/bin/env bash
# worker.sh [--dry-run] install | start ARGUMENTS... | status | logs | stop
# What the other scripts run on each host. On a single TPU VM it can be used directly.
set -euo pipefail
cd "$(dirname "$0")/.."
state=runs/.worker

if [[ ${1:-} == --dry-run ]]; then
  echo "Would ${2:-do nothing} in $PWD${3:+, with: ${*:3}}"
  exit
fi
mkdir -p "$state"

is_running() {
  ! flock --nonblock "$state/lock" true
}

free_space() {
  df --output=avail "$1" | tail -n 1
}

case ${1:-} in
  install)
    if ! command -v bwrap >/dev/null; then
      { sudo apt-get update --quiet=2 && sudo apt-get -o DPkg::Lock::Timeout=600 install --quiet=2 bubblewrap; } ||
        echo "warning: bubblewrap could not be installed, so no reward or tool can run a model's code." >&2
    fi
    # The VM images have Python 3.10, so uv fetches a newer one.
    python3 -m pip install --quiet --user uv
    [[ -x .venv/bin/python ]] || python3 -m uv venv --python 3.12 .venv
    python3 -m uv pip install --python .venv/bin/python --editable '.[tpu]'
    if [[ -f ~/.jaxrl_llm_token ]]; then
      install -D -m 600 ~/.jaxrl_llm_token ~/.cache/huggingface/token
      rm ~/.jaxrl_llm_token
    fi
    ;;
  start)
    exec 9>"$state/lock"
    flock --nonblock 9 || { echo "error: A run is going on this host. Stop it first." >&2 && exit 2; }
    rm -f "$state/exit"
    # Each host downloads the whole model. Its disk has 100 GiB, and its memory often several times that.
    if [[ ! ${HF_HUB_CACHE:-}${HF_HOME:-} ]] && (($(free_space /dev/shm) > $(free_space "$HOME"))); then
      export HF_HUB_CACHE=/dev/shm/huggingface
      loginctl enable-linger 2>/dev/null || true # Or systemd would empty that folder when this connection ends.
    fi
    [[ ! -f $state/log ]] || cat "$state/log" >>"$state/earlier.log"
    # The supervisor inherits the lock, and holds it until the exit status is on disk.
    # shellcheck disable=SC2016
    setsid nohup bash -c '"${@:2}" 9>&- & echo $! >"$1/pid"; wait $!; echo $? >"$1/exit"' supervisor "$state" \
      .venv/bin/jaxrl-llm train "${@:2}" --distributed </dev/null >"$state/log" 2>&1 &
    ;;
  status)
    code=$(cat "$state/exit" 2>/dev/null || true)
    if is_running; then
      echo status: running
    elif [[ ! -x .venv/bin/jaxrl-llm ]]; then
      echo status: bare
    elif [[ $code == 2 ]] && grep -q '^error: .*This may pass' "$state/log"; then
      echo status: outage
    elif [[ $code == 2 ]]; then
      echo status: mistake
    elif [[ $code == 0 ]] && ! grep -q '^Stopped after step' "$state/log"; then
      echo status: finished
    else
      echo status: interrupted
    fi
    ;;
  logs) tail -n 100 -F "$state/log" ;;
  stop) if is_running; then kill -TERM "$(cat "$state/pid")"; fi ;;
  *) sed -n '2,3s/^# //p' "$0" >&2 && exit 2 ;;
esac
