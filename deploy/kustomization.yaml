# From the repository's root, run deploy/make-passwords and deploy/push-image REGISTRY, then: kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: keepline

resources:
  - kubernetes/namespace.yaml
  - kubernetes/nats.yaml
  - kubernetes/classifier.yaml
  - kubernetes/store.yaml
  - kubernetes/gateway.yaml

# push-image writes these two values. Until then they name no registry, so that no stranger's image is pulled.
images:
  - name: keepline
    newName: run-push-image.invalid/keepline
    newTag: none

configMapGenerator:
  - name: keepline
    files: [keepline.toml]
  - name: nats
    files: [nats/cluster.conf, nats/accounts.conf]

secretGenerator:
  - name: passwords
    envs: [.env]
