# Fit each CSV file that is named on standard input, and print a line of numbers for it: the
# seconds taken, then flexmix's log-likelihood, or the mean, covariance and noise's scale.
# Usage: Rscript peers.R PACKAGE FORMULA FAMILY_OR_CLUSTERS
arguments <- commandArgs(trailingOnly = TRUE)
package <- arguments[1]
suppressPackageStartupMessages(library(package, character.only = TRUE))
formula <- as.formula(arguments[2])
setting <- arguments[3]

fit <- function(rows) {
  if (package == "flexmix") return(flexmix(formula, rows, k = as.integer(setting)))
  if (package == "glmmTMB") return(glmmTMB(formula, rows, family = setting))
  if (setting == "gaussian") lmer(formula, rows, REML = FALSE) else glmer(formula, rows, setting)
}

estimate <- function(model) {
  switch(package,
    flexmix = model@logLik,
    glmmTMB = c(fixef(model)$cond, VarCorr(model)$cond$task, sigma(model)),
    lme4 = c(fixef(model), VarCorr(model)$task, sigma(model))
  )
}

set.seed(0)
input <- file("stdin", "r")
while (length(path <- readLines(input, 1))) {
  rows <- read.csv(path)
  cat("read\n")
  readLines(input, 1)
  seconds <- system.time(model <- suppressMessages(suppressWarnings(fit(rows))))[["elapsed"]]
  cat(format(c(seconds, estimate(model)), digits = 15), "\n")
}
