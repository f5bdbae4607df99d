# Time one start of flexmix's mixture of regressions on each CSV file, in one R process.
# Usage: Rscript flexmix.R CLUSTERS FILE...
# Prints a line per file: seconds, log-likelihood, iterations, converged, then each task's cluster.
suppressPackageStartupMessages(library(flexmix))

arguments <- commandArgs(trailingOnly = TRUE)
set.seed(0)
for (file in arguments[-1]) {
  rows <- read.csv(file)
  terms <- paste(setdiff(names(rows), c("y", "task")), collapse = " + ")
  formula <- as.formula(paste("y ~", terms, "| task"))
  seconds <- system.time(fit <- flexmix(formula, rows, k = as.integer(arguments[1])))[["elapsed"]]
  labels <- clusters(fit)[!duplicated(rows$task)]
  cat(seconds, fit@logLik, fit@iter, as.integer(fit@converged), labels, "\n")
}
