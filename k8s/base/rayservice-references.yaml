# Lets Kustomize put the ConfigMaps' hashed names into the RayService.
nameReference:
  - kind: ConfigMap
    fieldSpecs:
      - kind: RayService
        path: spec/rayClusterConfig/headGroupSpec/template/spec/containers/envFrom/configMapRef/name
      - kind: RayService
        path: spec/rayClusterConfig/workerGroupSpecs/template/spec/containers/envFrom/configMapRef/name
