import dataclasses
import json
import sys

import click

from tracer.capture.doctor import FAILED, Ability, abilities, host_checks, target_checks
from tracer.cli.options import json_option
from tracer.cli.output import print_lines


def _ability_line(ability: Ability) -> str:
    reason = f" (see {', '.join(ability.blocked_by)})" if ability.blocked_by else ""
    return f"{'available' if ability.available else 'not available':<13}  {ability.commands}{reason}"


@click.command()
@click.option("-p", "--pid", type=click.IntRange(1), metavar="PID", help="Check this process too.")
@json_option
def doctor(pid: int | None, as_json: bool) -> None:
    """Check what works here, and say how to fix what does not.

    \b
      tensorsnoop doctor
      sudo tensorsnoop doctor -p 4242
    """
    checks = [*host_checks(), *target_checks(pid)] if pid else list(host_checks())
    healthy = all(check.status != FAILED for check in checks)
    if as_json:
        found = {"checks": checks, "abilities": abilities(checks)}
        print_lines([json.dumps({"ok": healthy, **found}, default=dataclasses.asdict)])
    else:
        for check in checks:
            print_lines([f"{check.status:<8} {check.name:<13} {check.detail}"])
            if check.fix:
                print_lines([f"{'':<22} {check.fix}"])
        print_lines(["", *map(_ability_line, abilities(checks))])
    sys.exit(0 if healthy else 1)
