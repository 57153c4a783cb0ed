"""Is a rewritten kernel or module the same as its original, less the sequences?

The edits are found by comparing the two files. The rewriter's note can only add to the checks.

    files, pair             two files or two trees, and the order of the checks
    wrapping, structure, note     every byte that is not code
    elf, kallsyms, placement, program, tables       a file as the kernel would load it
    instruction, listing, targets, edits            what changed, and where it can be entered
    patching, cpu, effects, faults, run             one run through one edit
    behaviour, gates, unwind, locality, rescan      the judgements
"""
