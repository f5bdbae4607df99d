# One chain of bayesm's normal mixture over regression coefficients, with its default priors.
# Rscript bayesm.R ROWS.csv COMPONENTS WARMUP DRAWS SEED OUTPUT
# Each draw is written as the weights, and then each component's mean and covariance.
given <- commandArgs(trailingOnly = TRUE)
rows <- read.csv(given[1])
warmup <- as.integer(given[3])
steps <- warmup + as.integer(given[4])
set.seed(as.integer(given[5]))

as_task <- function(own) list(y = own$y, X = as.matrix(own[grep("^x", names(own))]))
fit <- bayesm::rhierLinearMixture(
  Data = list(regdata = unname(lapply(split(rows, rows$task), as_task))),
  Prior = list(ncomp = as.integer(given[2])),
  Mcmc = list(R = steps, keep = 1, nprint = 0)
)

as_moments <- function(component) c(component$mu, solve(tcrossprod(component$rooti)))
as_draw <- function(step) {
  c(fit$nmix$probdraw[step, ], unlist(lapply(fit$nmix$compdraw[[step]], as_moments)))
}
writeBin(unlist(lapply((warmup + 1):steps, as_draw), use.names = FALSE), given[6])
