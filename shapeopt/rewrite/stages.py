"""The stages that rules register with."""

from shapeopt.rewrite.registry import Stage

fold = Stage("fold")  # also applied to each UOp as it is lifted, because shapes hang on its results
simplify = Stage("simplify")
recognize = Stage("recognize")
algebra = Stage("algebra")  # after `recognize`, whose patterns it would scramble
layout = Stage("layout")
specialize = Stage("specialize")
share = Stage("share")
lower = Stage("lower")
fuse = Stage("fuse")
