# kubectl apply --kustomize deploy; see docs/operations/deployment.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
# Keep this apart from the workers' namespace: whoever can create pods here can read the server's keys.
namespace: skyweb-server
resources: [kubernetes-server.yaml]
images:
  - {name: skyweb, newName: registry.example.com/skyweb, newTag: "1"}
configMapGenerator:
  - {name: settings, envs: [skyweb.env]}
  - {name: nginx, files: [default.conf=nginx.conf]}
