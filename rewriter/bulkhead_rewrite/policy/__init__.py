"""Policies: what a confined module may do, as text that a person can review.

model, reader, writer   A policy, and its file NAME.policy.
generate                Binds a policy to one build of a module, from its boundary and its BTF.
derive                  Adds the rules that a module's interfaces and its own code call for:
  survey, analysis        what can be read off a module;
  interfaces, homes       the reviewed tables of the kernel's interfaces and objects;
  grants, loans           the rules;
  kernel, facts           what they rest on in one build of the kernel.
trial, learned          Run a workload in QEMU, and read what the kernel noted.
learn, widen            Turn those notes into rules.
check, graph            Help a person to review policies.
coverage, reach         Say how well a policy is known to fit, and how much it gives away.
policy_set              Hands confine/ the rules that shape a module.
locked                  Compiles policies into the form that the kernel reads.
"""

from ..confine.identity import module_hash
from .model import Policy
from .reader import load, load_all

__all__ = ["Policy", "load", "load_all", "module_hash"]
