"""The native ops: a file for each, under the op's name. The C++ checks every tensor itself."""
