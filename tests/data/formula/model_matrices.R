# Writes R's model matrices for test_r_spellings.py: Rscript model_matrices.R > model_matrices.json
library(splines)

d <- data.frame(
  x = c(0.3, -1.2, 2.1, -0.4, 0.9, 1.6, -2.3, 0.1, -0.7, 1.1),
  z = c(1.5, 4.2, 2.9, 3.3, 1.1, 4.9, 2.2, 3.8, 2.6, 1.8),
  k = c(1, 2, 3, 4, 1, 2, 3, 4, 2, 3),
  m = c(0.5, NA, -1, 2, NA, 0.2, 1.4, -0.3, 0.8, 3),
  f = c("b", "a", "c", "a", "b", "c", "a", "b", "c", "a"),
  h = c("u_1", "u_1", "v_22", "v_22", "v_22", "u_1", "u_1", "u_1", "v_22", "v_22"),
  log.r = c(1.2, 1.9, 1.4, 1.1, 1.7, 1.5, 1.05, 1.8, 1.3, 1.6),
  day = sprintf("2020-0%d-1%d", c(1, 2, 3, 1, 2, 3, 1, 2, 3, 1), 0:9),
  stringsAsFactors = TRUE
)

formulas <- expression(
  I(k^2) + I(-x^2) + I(2^-x) + I(z^2^0.5) + factor(k):x,
  I(-k %% 3) + I(2 * k %% 3) + I(k %/% 2 * 3) + I(-z %/% 2),
  I(!x > 0) + I(x > 0 & z > 2 | k == 1) + I(!k %in% 2:3) + I(f %in% c("a", "b")),
  I((x > 0) + (z > 2)) + I((x > 0) == TRUE) + I((z > 3) != F) + xor(x > 0, z > 2),
  I(k == "2") + sin(2 * pi * z) + I(k * 1L) + (z > 3) + (k %% 2),
  ifelse(x > 0, z, -1) + pmax(x, 0, z - 3) + pmin(x, 0.5) + replace(x, x > 0, 0),
  log(k, 2) + log(z, base = 10) + log(base = 3, z + 1) + log(log.r),
  ifelse(x > 0, "p", ifelse(z > 3, "q", "r")),
  as.factor(k) + relevel(f, ref = "b"),
  relevel(factor(k), ref = 2) + relevel(factor(k + 1), ref = "4"),
  factor(k, levels = 4:1, labels = c("d", "c", "b", "a")) + factor(f, labels = c("u", "v", "v")),
  ordered(k) + factor(f, levels = c("c", "a", "b"), ordered = TRUE),
  as.numeric(f) + as.integer(-2 * z) + as.numeric(as.character(factor(10 * k))),
  interaction(f, h),
  I(f:h),
  cut(x, 3) + cut(z, c(0, 2, 3, Inf), right = FALSE) + cut(log.r, 4, labels = FALSE),
  cut(x, quantile(x), include.lowest = TRUE) + cut(z, seq(1, 5, length.out = 3)),
  cut(x, quantile(x)),
  scale(x, scale = FALSE) + scale(z, center = F) + scale(k, TRUE, 2 * sd(k)) + scale(log.r)[, 1],
  poly(x, 2, raw = TRUE) + poly(z, 3) + poly(k, deg = 2)[, 2],
  poly(x, z, degree = 2),
  ns(x, 3) + splines::ns(z, df = 2):h,
  ns(log.r, knots = c(1.3, 1.6), Boundary.knots = c(1.1, 1.8)),
  0 + ns(x, 4, intercept = TRUE),
  bs(x) + bs(z, df = 4, degree = 2),
  bs(log.r, knots = median(log.r), Boundary.knots = c(1, 2)),
  qlogis(z / 6) + plogis(x) + qnorm(z / 6) + asin(sqrt(z / 6)) + lgamma(z) + signif(z / 7, 2),
  ifelse(is.na(m), mean(m, na.rm = TRUE), m) + is.na(m) + I(!is.na(m) & m > 0),
  I(is.na(m) * x + (m > 0)),
  ifelse(x > -1, x, NA),
  I(x - mean(x)) + I(z / sd(z)) + I((k - min(k)) / diff(range(k))) + I(x / max(x, 5)),
  I(x / IQR(z) / mad(z)) + I(x - quantile(x, 0.8, type = 6)) + I(z - weighted.mean(z, k)),
  (x + z + h)^2 - x:z,
  f / x,
  h + x %in% h,
  f * h - 1,
  (x + 0) * z,
  C(f, sum) + C(factor(k), contr.helmert),
  C(f, contr.treatment(3, base = 2)) + C(factor(k), "contr.SAS"),
  grepl("^u", h) + nchar(as.character(h)):x + I(toupper(substr(f, 1, 1)) == "B"),
  paste(gsub("[0-9]", "", h), k > 2),
  as.numeric(as.Date(day)) + format(as.Date(day), "%m") + I(as.Date(day) > as.Date("2020-02-12")),
  rowMeans(cbind(x, z)) + findInterval(z, c(2, 3)) + lme4::dummy(f, "b")
)

json_list <- function(x) {
  items <- if (is.numeric(x)) sprintf("%.10g", x) else encodeString(as.character(x), quote = '"')
  paste0("[", paste(replace(items, is.na(x), "null"), collapse = ","), "]")
}
json_object <- function(keys, values) {
  paste0("{\n", paste0(encodeString(keys, quote = '"'), ": ", values, collapse = ",\n"), "\n}")
}
texts <- sapply(formulas, deparse1)
matrices <- sapply(texts, function(text) json_list(zapsmall(model.matrix(reformulate(text), d), 14)))
sections <- c(json_object(names(d), sapply(d, json_list)), json_object(texts, matrices))
cat(json_object(c("frame", "matrices"), sections), "\n", sep = "")
