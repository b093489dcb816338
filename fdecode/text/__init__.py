"""The one definition of a completion's text, behind `texts`, `stream`, stop strings and grammars."""
