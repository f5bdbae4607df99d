# One chain of bayesm's hierarchical multinomial logit, with normal tastes and its default priors.
# Rscript bayesm_choice.R ROWS.csv ALTERNATIVES STEPS SEED OUTPUT
# The output is the seconds taken, and then 500 draws by people by terms from the chain's later half.
given <- commandArgs(trailingOnly = TRUE)
rows <- read.csv(given[1])
size <- as.integer(given[2])
steps <- as.integer(given[3])
set.seed(as.integer(given[4]))

as_person <- function(own) {
  list(y = (which(own$chosen == 1) - 1) %% size + 1, X = as.matrix(own[grep("^x", names(own))]))
}
people <- unname(lapply(split(rows, rows$person), as_person))
seconds <- system.time(
  fit <- bayesm::rhierMnlRwMixture(
    Data = list(p = size, lgtdata = people),
    Prior = list(ncomp = 1),
    Mcmc = list(R = steps, keep = steps %/% 1000, nprint = 0)
  )
)[["elapsed"]]
writeBin(c(seconds, aperm(fit$betadraw[, , 501:1000], c(2, 1, 3))), given[5])
