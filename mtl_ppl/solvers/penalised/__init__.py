"""The penalised solver: joint feature selection by the l1∘lp penalty, and its strength."""
