"""Checks the docstrings of the modules named on the command line, each in a new job of one.

A public call must name all its arguments, and have an example that prints what it shows.
"""

import doctest
import importlib
import inspect
import os
import re
import sys
import tempfile

import numpy as np

import psvar

FOLDER = os.getcwd()


def public_calls(module):
    for name in module.__all__:
        item = getattr(module, name)
        if not callable(item) or (inspect.isclass(item) and issubclass(item, Exception)):
            continue
        yield name, item
        for attribute, method in vars(item).items() if inspect.isclass(item) else ():
            is_override = any(hasattr(base, attribute) for base in item.__bases__)
            is_public = inspect.isfunction(method) and not attribute.startswith("_")
            is_for_subclasses = getattr(method, "__isabstractmethod__", False)
            if is_public and (method.__doc__ or not is_override) and not is_for_subclasses:
                yield f"{name}.{attribute}", method


def faults_of(name, call):
    text = call.__doc__ or ""
    if name.startswith("Job."):  # they are checked as functions of psvar
        return
    if ">>>" not in text:
        yield "has no example"
    has_private_constructor = "Made by `" in text
    for argument in () if has_private_constructor else inspect.signature(call).parameters:
        if argument != "self" and not re.search(rf"\b{argument}\b", text.partition(">>>")[0]):
            yield f"does not describe {argument}"
    if not examples_pass(name, text):
        yield "has an example that fails"


def examples_pass(name, text):
    names = {"np": np, "psvar": psvar, "torch": sys.modules.get("torch")}
    test = doctest.DocTestParser().get_doctest(text, names, name, None, None)
    os.chdir(tempfile.mkdtemp(dir=FOLDER))
    psvar.init()
    failed = doctest.DocTestRunner().run(test).failed
    psvar.shutdown()
    return not failed


faults = []
for module in map(importlib.import_module, sys.argv[1:]):
    if not examples_pass(module.__name__, module.__doc__):
        faults.append(f"{module.__name__} has an example that fails")
    for name, call in public_calls(module):
        faults += [f"{name} {fault}" for fault in faults_of(name, call)]
        print("checked", name)
sys.exit("\n".join(faults) or None)
