"""Is a rewritten kernel or module the same as its original, less the sequences?

The edits are found by comparing the two files. The rewriter's note can only add to the checks.

    files, pair             two files or two trees, and the order of the checks
    wrapping, structure, note     every byte that is not code
    elf, kallsyms, placement, program               a file as the kernel would load it
    layouts, probing, tables                        its tables, in whichever form it has them
    instruction, listing, targets, edits            what changed, and where it can be entered
    patching, cpu, effects, faults, run             one run through one edit
    behaviour, liveness, gates, unwind, locality    the judgements of edits
    cfi, native_patches                             changes that no run shows
    forms, rescan, exemptions                       the sequences that are left
"""
