/* exp_log.h: exp and log from the four operations alone. libm picks its code by the CPU, and the last bit
 * of a result would reach the model. Both are good to about 1e-14. */
#ifndef KL_MODELS_EXP_LOG_H
#define KL_MODELS_EXP_LOG_H

/* For x <= 0. Below -60 it gives 0, so that no gradient is a slow, subnormal float. NaN gives NaN. */
double kl_exp(double x);
/* For x > 0. NaN gives NaN. */
double kl_ln(double x);

#endif
