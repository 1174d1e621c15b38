from django.urls import path, re_path

from gateway import views

urlpatterns = [
    path("chat/completions", views.ChatCompletionsView.as_view()),
    path("responses", views.ResponsesView.as_view()),
    path("responses/input_tokens", views.ResponsesTokenCountView.as_view()),
    path("messages", views.MessagesView.as_view()),
    path("messages/count_tokens", views.MessagesTokenCountView.as_view()),
    path("embeddings", views.EmbeddingsView.as_view()),
    path("models", views.ModelListView.as_view()),
    path("models/<path:model>", views.ModelView.as_view()),
    re_path("", views.UnknownPathView.as_view()),
]
