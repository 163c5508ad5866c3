"""The stages that rules register with, in the order in which they run."""

from shapeopt.rewrite.registry import Stage

lift = Stage("lift")  # its rules are carried out as each node is read
fold = Stage("fold")  # also applied to each UOp as it is lifted, because shapes hang on its results
share = Stage("share")
simplify = Stage("simplify")
recognize = Stage("recognize")
algebra = Stage("algebra")  # after `recognize`, whose patterns it would scramble
layout = Stage("layout")
# The rest belong to the targets.
specialize = Stage("specialize")
lower = Stage("lower")
tile = Stage("tile")  # after `lower`, because no other rule should look into its tables and strips
fuse = Stage("fuse")

ORDER = tuple(
    stage.name for stage in (lift, fold, share, simplify, recognize, algebra, layout, specialize, lower, tile, fuse)
)
