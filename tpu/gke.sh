#!/usr/bin/env bash
# gke.sh --name NAME --image IMAGE --type v5e-16 --topology 4x4 [--slices N] [--service-account NAME] -- CONFIG --workdir gs://BUCKET/RUN ...
# Fills in jobset.yaml and applies it with kubectl. --dry-run prints the manifest.
set -euo pipefail
# shellcheck source=tpu/options.sh
source "$(dirname "$0")/options.sh"
need image type topology
need_train_arguments
case $type in
  v4-*) accelerator=tpu-v4-podslice ;;
  v5e-* | v5litepod-*) accelerator=tpu-v5-lite-podslice ;;
  v5p-*) accelerator=tpu-v5p-slice ;;
  v6e-*) accelerator=tpu-v6e-slice ;;
  *) fail "Unknown --type '$type'. Give v4, v5e, v5p or v6e with a size, as in v5e-16." ;;
esac
[[ $topology =~ ^[1-9][0-9]*(x[1-9][0-9]*){1,2}$ ]] || fail "--topology must be like 4x4 or 2x4x4."
chips=$((${topology//x/*}))
((chips % 4 == 0)) || fail "The manifest is for hosts with 4 chips, and $topology has $chips."

# Each as a JSON string. Kubernetes reads $(NAME) in an argument as a variable, and $$ as $.
arguments=$(python3 -c 'import json, sys; print(json.dumps([a.replace("$", "$$") for a in sys.argv[1:]]))' \
  train "${train[@]}" --distributed)
manifest=$(
  NAME=$name SLICES=$slices HOSTS=$((chips / 4)) ACCELERATOR=$accelerator TOPOLOGY=$topology IMAGE=$image \
    ACCOUNT=$service_account HOST_NETWORK=$([[ $host_network ]] && echo true || echo false) \
    ARGUMENTS=$arguments python3 -c 'import os, string, sys; print(string.Template(sys.stdin.read()).substitute(os.environ))' \
    <"$here/jobset.yaml"
)
if [[ $dry_run ]]; then echo "$manifest"; else kubectl apply -f - <<<"$manifest"; fi
