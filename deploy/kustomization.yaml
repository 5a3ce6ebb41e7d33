# kubectl apply --kustomize deploy; see docs/operations/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# Not the workers' namespace: whoever may make pods in this one can read the keys.
namespace: skyweb-server
resources: [kubernetes-server.yaml]
images:
  - {name: skyweb, newName: registry.example.com/skyweb, newTag: "1"}
configMapGenerator:
  - {name: settings, envs: [skyweb.env]}
  - {name: nginx, files: [default.conf=nginx.conf]}
