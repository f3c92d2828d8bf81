#!/usr/bin/env bash
# resume.sh --name NAME --zone ZONE --type v5e-16 [--slices N] [--spot] [--watch] -- CONFIG --workdir gs://BUCKET/RUN ...
# Gets the run going again: replaces the VMs if they were preempted, and launches unless it is running or finished.
# With --watch it goes on doing so until the run is finished.
set -euo pipefail
# shellcheck source=tpu/options.sh
source "$(dirname "$0")/options.sh"
need zone type
need_train_arguments
[[ " ${train[*]}" =~ \ --workdir[=\ ]gs:// ]] || fail "A preemption erases the VMs' disks. Give a gs:// --workdir."

if [[ $dry_run ]]; then
  echo "# If the VMs were preempted:"
  delete
  create
  set_up
  echo "# If the run is neither going nor finished:"
  workers start "${train[@]}"
  exit
fi

costly="Its VMs cost money until delete.sh."
launches=0 outages=0
while true; do
  found=$(state)
  case $found in
    '' | SUSPENDED | FAILED)
      [[ ! $found ]] || delete
      create
      set_up
      workers start "${train[@]}"
      launches=0 outages=0
      ;;
    ACTIVE)
      # A host that does not answer is being preempted, or will answer next time.
      case $(on_nodes ssh_to 'bash jaxrl_llm/tpu/worker.sh status 2>/dev/null || echo status: bare' || echo status: silent) in
        *"status: silent"*) echo "Not all hosts of $name answer." >&2 ;;
        *"status: running"*) echo "The run is going." >&2 ;;
        *"status: bare"*) set_up && workers start "${train[@]}" ;;
        *"status: mistake"*) fail "The run ended with a mistake in its config or data. See logs.sh, then use launch.sh. $costly" ;;
        *"status: outage"*)
          ((++outages <= 60)) || fail "The Hugging Face hub could not be reached in 60 tries. See logs.sh. $costly"
          workers start "${train[@]}"
          ;;
        *"status: interrupted"*)
          ((++launches <= 3)) || fail "The run has failed three times on these VMs. See logs.sh. $costly"
          workers start "${train[@]}"
          ;;
        *"status: finished"*) echo "The run is finished. $costly" && exit ;;
      esac
      ;;
    *) echo "$name is $found." >&2 ;;
  esac
  [[ $watch ]] || exit 0
  sleep "$poll"
done
