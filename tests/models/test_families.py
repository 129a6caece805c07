"""Every built-in family, under the contract that other people's take."""

from hexinfer.models.registry import built_in_families
from support.families import contract

globals().update({suite.__name__: suite for suite in map(contract, built_in_families())})
