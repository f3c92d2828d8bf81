# shellcheck shell=bash disable=SC2034
# Sourced by the scripts beside it: their options, and how they call gcloud.

here=$(cd "$(dirname "${BASH_SOURCE[0]}")" && pwd)
name=${TPU_NAME:-} zone=${TPU_ZONE:-} project=${TPU_PROJECT:-} type=${TPU_TYPE:-} slices=${TPU_SLICES:-1}
poll=${TPU_POLL_SECONDS:-30} spot='' dry_run='' watch='' token_file='' image='' topology=''
service_account=default host_network=''
train=()

fail() {
  echo "error: $*" >&2
  exit 2
}

usage() {
  sed -n '2,/^[^#]/s/^# \{0,1\}//p' "$0"
  echo "tpu/README.md lists the options. --dry-run prints the commands and runs none."
}

while (($#)); do
  if [[ $1 == --*=* ]]; then set -- "${1%%=*}" "${1#*=}" "${@:2}"; fi
  case $1 in
    --name | --zone | --project | --type | --slices | --token-file | --image | --topology | --service-account)
      (($# > 1)) || fail "$1 needs a value."
      variable=${1#--}
      printf -v "${variable//-/_}" %s "$2"
      shift
      ;;
    --spot | --dry-run | --watch | --host-network)
      variable=${1#--}
      printf -v "${variable//-/_}" yes
      ;;
    -h | --help) usage && exit ;;
    --) train=("${@:2}") && break ;;
    *) fail "Unknown option $1. The arguments of 'jaxrl-llm train' go after '--'." ;;
  esac
  shift
done
[[ $name =~ ^[a-z]([-a-z0-9]*[a-z0-9])?$ ]] || fail "Give --name or TPU_NAME, in lower-case letters, digits and hyphens."
[[ $slices =~ ^[1-9][0-9]*$ ]] || fail "--slices must be a whole number from 1."

need() {
  local variable
  for variable; do [[ ${!variable} ]] || fail "Give --$variable."; done
}

need_train_arguments() {
  ((${#train[@]})) || fail "Give the arguments of 'jaxrl-llm train' after '--', as in: -- CONFIG --workdir gs://BUCKET/RUN"
}

# Single quotes, which every shell reads alike.
quoted() {
  local word escaped="'\\''" words=()
  for word; do
    if [[ $word =~ ^[-A-Za-z0-9_./:=,@]+$ ]]; then words+=("$word"); else words+=("'${word//\'/$escaped}'"); fi
  done
  printf '%s\n' "${words[*]}"
}

run() {
  if [[ $dry_run ]]; then quoted "$@"; else "$@"; fi
}

tpus() {
  run gcloud compute tpus "$@" "--zone=$zone" ${project:+"--project=$project"}
}

# Calls a function with the name of each slice's node, for all at once. Fails if any call does.
on_nodes() {
  local slice job jobs=() status=0
  for ((slice = 0; slice < slices; slice++)); do
    if ((slices == 1)); then "$1" "$name" "${@:2}" & else "$1" "$name-$slice" "${@:2}" & fi
    jobs+=($!)
  done
  for job in "${jobs[@]}"; do wait "$job" || status=$?; done
  return "$status"
}

ssh_to() {
  tpus tpu-vm ssh "$1" --worker=all "--command=$2"
}

# Runs tpu/worker.sh on every host.
workers() {
  on_nodes ssh_to "$(quoted bash jaxrl_llm/tpu/worker.sh "$@")"
}

# The queued resource's state; nothing if there is none. A failure to ask is an error, and not an answer.
state() {
  tpus queued-resources list '--format=value(name.basename(),state.state)' | awk -v name="$name" '$1 == name { print $2 }'
}

create() {
  local runtime nodes=("--node-id=$name") found
  case $type in
    v4-*) runtime=tpu-ubuntu2204-base ;;
    v5e-* | v5litepod-*) runtime=v2-alpha-tpuv5-lite ;;
    v5p-*) runtime=v2-alpha-tpuv5 ;;
    v6e-*) runtime=v2-alpha-tpuv6e ;;
    *) fail "Unknown --type '$type'. Give v4, v5e, v5p or v6e with a size, as in v5e-16." ;;
  esac
  ((slices == 1)) || nodes=("--node-count=$slices" "--node-prefix=$name")
  tpus queued-resources create "$name" "--accelerator-type=${type/#v5e-/v5litepod-}" "--runtime-version=$runtime" \
    "${nodes[@]}" ${spot:+--spot}
  while [[ ! $dry_run ]]; do
    found=$(state)
    [[ $found != ACTIVE ]] || break
    [[ $found && $found != FAILED && $found != SUSPEND* ]] || fail "$name is ${found:-gone}. Delete it, and try again."
    echo "$name is $found." >&2
    sleep "$poll"
  done
}

delete() {
  tpus queued-resources delete "$name" --force --quiet
}

copy_to() {
  tpus tpu-vm scp "$2" "$1:$3" --worker=all
}

# gcloud copies to several hosts only with its key in an agent. If it is in none, this starts one for the caller to end.
load_key() {
  local key=${HOME:-}/.ssh/google_compute_engine
  [[ -f $key ]] || on_nodes ssh_to true # The first connection makes the key.
  if [[ -f $key ]] && ! ssh-add -T "$key.pub" 2>/dev/null; then
    eval "$(ssh-agent -s)" >/dev/null
    agent=$SSH_AGENT_PID
    ssh-add -q "$key"
  fi
}

set_up() (
  [[ ! $token_file || -r $token_file ]] || fail "Cannot read --token-file $token_file."
  scratch=$(mktemp -d) agent=''
  trap 'rm -r "$scratch"; [[ ! $agent ]] || kill "$agent"' EXIT
  if [[ ! $dry_run ]]; then
    load_key
    git -C "$here/.." ls-files -z --cached --others --exclude-standard |
      (cd "$here/.." && while IFS= read -r -d '' file; do [[ ! -e $file ]] || printf '%s\0' "$file"; done) |
      tar -C "$here/.." --null -T - -czf "$scratch/code.tar.gz"
  fi
  on_nodes copy_to "$scratch/code.tar.gz" jaxrl_llm.tar.gz
  if [[ $token_file ]]; then on_nodes copy_to "$token_file" .jaxrl_llm_token; fi
  on_nodes ssh_to 'mkdir -p jaxrl_llm && tar -xzf jaxrl_llm.tar.gz -C jaxrl_llm && bash jaxrl_llm/tpu/worker.sh install'
)
