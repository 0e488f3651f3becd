"""Saves that store only what changed, and the freeing of what no step needs any more.

Nothing is locked, and any process may die at any point. These invariants keep every step whole:

1. A shared file is written once, under a name that no other save uses, and never changed.
2. An index names only files that were all there just before its commit.
3. Step N names only files that steps up to N wrote. So an index that cannot be read puts only
   those out of reach of freeing.
4. A save claims the files that it may name, and its own, before it looks at them. It withdraws
   the claim only after its commit, or once that cannot happen any more.
5. Whoever frees files condemns them first, then reads the claims, then the indexes, and deletes
   only what none of them names. The condemnation is withdrawn last.
6. A save does not build on a condemned file.

Of a claim and a condemnation, the later one's author sees the earlier. So either the file stays, or
the save does without it. A claim that is gone belongs to an index that is already there to be read.
What a dead process leaves only keeps files for longer, until `gc` removes it by age.
"""
