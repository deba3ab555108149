"""Ways to run the maths of `learning/` faster. None of them changes what is learnt."""
