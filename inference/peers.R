# Read the name of a CSV file from standard input, and then a formula. Fit it, and print a line of
# numbers: the seconds taken, the log-likelihood and, except for flexmix, the mean, the first
# factor's covariance and the noise's scale. Repeat until the input ends.
# Usage: Rscript peers.R PACKAGE FAMILY_OR_CLUSTERS
arguments <- commandArgs(trailingOnly = TRUE)
package <- arguments[1]
suppressPackageStartupMessages(library(package, character.only = TRUE))
setting <- arguments[2]

fit <- function(formula, rows) {
  if (package == "flexmix") return(flexmix(formula, rows, k = as.integer(setting)))
  if (package == "glmmTMB") return(glmmTMB(formula, rows, family = setting))
  if (setting == "gaussian") lmer(formula, rows, REML = FALSE) else glmer(formula, rows, setting)
}

estimate <- function(model) {
  switch(package,
    flexmix = model@logLik,
    glmmTMB = c(logLik(model), fixef(model)$cond, VarCorr(model)$cond[[1]], sigma(model)),
    lme4 = c(logLik(model), fixef(model), VarCorr(model)[[1]], sigma(model))
  )
}

set.seed(0)
input <- file("stdin", "r")
while (length(path <- readLines(input, 1))) {
  rows <- read.csv(path, stringsAsFactors = TRUE)
  cat("read\n")
  formula <- as.formula(readLines(input, 1))
  start <- Sys.time()
  model <- suppressMessages(suppressWarnings(fit(formula, rows)))
  seconds <- as.numeric(Sys.time() - start, units = "secs")
  cat(format(c(seconds, estimate(model)), digits = 15), "\n")
}
