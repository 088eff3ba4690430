package kubetest

import (
	"errors"
	"io/fs"
	"os"
	"strings"
	"testing"
)

func TestCustomResourcesCanFollowTheirDefinition(t *testing.T) {
	c := Shared(t)
	ns := c.Namespace(t)
	c.Apply(t, `
# A document of comments alone.
---
apiVersion: apiextensions.k8s.io/v1
kind: CustomResourceDefinition
metadata: {name: mice.example.test}
spec:
  group: example.test
  scope: Namespaced
  names: {kind: Mouse, plural: mice}
  versions:
    - name: v1
      served: true
      storage: true
      subresources: {status: {}}
      schema: {openAPIV3Schema: {type: object, x-kubernetes-preserve-unknown-fields: true}}
---
apiVersion: v1
kind: List
items:
  - {apiVersion: example.test/v1, kind: Mouse, metadata: {name: one, namespace: `+ns.Name+`}, spec: {colour: grey}}
`)
	mouse := Ref{"example.test/v1", "Mouse", ns.Name, "one"}
	c.PatchStatus(t, mouse, "mood: calm")
	if object, _ := c.Get(t, mouse); !strings.Contains(string(object), `"spec":{"colour":"grey"},"status":{"mood":"calm"}`) {
		t.Errorf("the object is %s", object)
	}
	c.Delete(t, mouse)
	if _, exists := c.Get(t, mouse); exists {
		t.Error("the object outlived its deletion")
	}
}

func TestAProgramEndsWithItsLifelineAndLeavesNothing(t *testing.T) {
	report := t.TempDir() + "/folder"
	p, err := startProcess("sh", nil, "-c", `pwd >"$0"; exec sleep 3600`, report)
	if err != nil {
		t.Fatal(err)
	}
	var folder []byte
	await(t, "the program runs", func() bool {
		folder, _ = os.ReadFile(report)
		return len(folder) > 0
	})
	p.stop()
	if _, err := os.Stat(strings.TrimSpace(string(folder))); !errors.Is(err, fs.ErrNotExist) {
		t.Errorf("its folder is still there: %v", err)
	}
}
