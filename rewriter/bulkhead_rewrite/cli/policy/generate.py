"""The `policy generate` command, which binds a policy to each module's entries and exits."""

import argparse
import os

from ...errors import InputError, file_errors
from .. import options, terminal
from . import shared


def parser() -> options.Parser:
    parser = shared.new_parser(
        "generate",
        "Find each module's entries and exits, and bind a policy to it.",
        "dummy.ko -o bound --from policies",
    )
    add, path = parser.add_argument, options.path
    add("modules", metavar="INPUT", nargs="+", type=path, help="a module as linked, or a directory")
    add("-o", "--output", metavar="DIR", type=path, required=True, help="where NAME.policy goes")
    add("--from", dest="stored", metavar="PATH", type=path, help="keep the rules of these policies")
    add("--only-stored", action="store_true", help="pass over modules that --from does not cover")
    parser.add_list("--exclude", "MODULE", "pass over these modules")
    shared.add_kernel(parser, "derive rules from the interfaces and the code, for this kernel")
    shared.add_action(parser)
    shared.add_base(parser)
    parser.set_defaults(run=run)
    return parser


def run(arguments: argparse.Namespace) -> int:
    """Write NAME.policy for each module, keeping the rules of the policies that --from names."""
    from ...policy import derive, facts, generate, model, modules, reader, writer

    if arguments.only_stored and not arguments.stored:
        raise InputError("--only-stored needs the policies; add --from PATH")
    for option in "action", "enforce":
        if getattr(arguments, option) and not arguments.kernel:
            raise InputError(f"--{option} is for derived policies; add --kernel IMAGE")
    stored = shared.read_policies([arguments.stored] if arguments.stored else [])
    found = modules.read_all(arguments.modules)
    shared.require_some(stored, found, arguments.stored)
    if arguments.only_stored:
        found = {name: module for name, module in found.items() if name in stored}
    excluded = set(map(model.module_name, arguments.exclude))
    found = {name: module for name, module in found.items() if name not in excluded}
    beside, lines = {}, []
    if arguments.kernel:
        kernel = shared.read_kernel(arguments)
        derived = derive.derive(
            found, stored, kernel, arguments.output, arguments.action, arguments.enforce
        )
        policies, lines = derived.policies, shared.actions(derived)
        path = os.path.join(arguments.output, facts.FILE)
        # The policies of other modules may be there already.
        if os.path.exists(path) and any(
            file.stem not in found for file in reader.files_of(arguments.output)
        ):
            derived.facts.read(path)
        beside[path] = derived.facts.as_text()
    else:
        policies = generate.generate(found, stored, shared.base_btf(arguments), arguments.output)
    for policy in policies:
        writer.check_replaceable(policy, stored.get(policy.module))
    with file_errors(arguments.output, "create"):
        os.makedirs(arguments.output, exist_ok=True)
    writer.save(policies, beside)
    shared.show(lines)
    entries = shared.counted(sum(len(policy.entries) for policy in policies), "entry", "entries")
    exits = shared.counted(sum(len(policy.exits) for policy in policies), "exit", "exits")
    written = shared.counted(len(policies), "policy", "policies")
    if unused := sorted(stored.keys() - found.keys()):
        terminal.show(f"Passed over, since INPUT has no such module: {' '.join(unused)}\n")
    terminal.show(f"{arguments.output}: {written}, with {entries} and {exits}\n")
    return 0
