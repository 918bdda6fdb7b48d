# Run ./make-passwords, name your image below, then: kubectl apply -k deploy
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: keepline

resources:
  - kubernetes/namespace.yaml
  - kubernetes/nats.yaml
  - kubernetes/classifier.yaml
  - kubernetes/store.yaml
  - kubernetes/gateway.yaml

images:
  - name: keepline
    newName: keepline
    newTag: 0.2.0

configMapGenerator:
  - name: keepline
    files: [keepline.toml]
  - name: nats
    files: [nats/cluster.conf, nats/accounts.conf]

secretGenerator:
  - name: passwords
    envs: [.env]
