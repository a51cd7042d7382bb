"""Attribution consistency and label-free fairness, after Howard Yang and Jessica Foo's article
"Towards a comparable metric for AI model interpretability". Captum computes the attributions."""
