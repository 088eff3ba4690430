package kubetest

import (
	"cmp"
	"context"
	"encoding/json"
	"errors"
	"io"
	"net/http"
	"strings"
	"testing"
	"time"

	"go.yaml.in/yaml/v3"
)

func (c *Cluster) send(ctx context.Context, method, path, contentType, body string) (status int, reply []byte, err error) {
	req, err := http.NewRequestWithContext(ctx, method, c.URL+path, strings.NewReader(body))
	if err != nil {
		return 0, nil, err
	}
	req.Header.Set("Authorization", "Bearer "+c.AdminToken)
	req.Header.Set("Content-Type", cmp.Or(contentType, "application/json"))
	resp, err := c.client.Do(req)
	if err != nil {
		return 0, nil, err
	}
	defer resp.Body.Close()
	reply, err = io.ReadAll(resp.Body)
	return resp.StatusCode, reply, err
}

// Try sends a request as the administrator. The content type is JSON unless one is given.
func (c *Cluster) Try(t testing.TB, method, path, contentType, body string) (status int, reply []byte) {
	t.Helper()
	status, reply, err := c.send(context.WithoutCancel(t.Context()), method, path, contentType, body)
	if err != nil {
		t.Fatal(err)
	}
	return status, reply
}

// Do is Try for a request that must succeed.
func (c *Cluster) Do(t testing.TB, method, path, contentType, body string) []byte {
	t.Helper()
	status, reply := c.Try(t, method, path, contentType, body)
	if status/100 != 2 {
		t.Fatalf("%s %s: status %d: %s", method, path, status, reply)
	}
	return reply
}

// Ref names an object. The namespace is ignored for a kind that has none, and is else "default" unless given.
type Ref struct{ APIVersion, Kind, Namespace, Name string }

// Path returns where an object is. It waits for a kind whose definition has only just been applied.
func (c *Cluster) Path(t testing.TB, ref Ref) (path string) {
	t.Helper()
	root := "/apis/" + ref.APIVersion
	if ref.APIVersion == "v1" {
		root = "/api/v1"
	}
	await(t, "the kind "+ref.Kind+" is served at "+root, func() bool {
		var served struct {
			Resources []struct {
				Name, Kind string
				Namespaced bool
			}
		}
		if status, reply := c.Try(t, http.MethodGet, root, "", ""); status == http.StatusOK {
			decode(t, reply, &served)
		}
		for _, r := range served.Resources {
			if r.Kind == ref.Kind && !strings.Contains(r.Name, "/") {
				if path = root; r.Namespaced {
					path += "/namespaces/" + cmp.Or(ref.Namespace, "default")
				}
				path += "/" + r.Name + "/" + ref.Name
				return true
			}
		}
		return false
	})
	return path
}

// Apply creates or updates the object in each YAML document, in order, by server-side apply.
// A field that an earlier call set and this one leaves out is removed.
func (c *Cluster) Apply(t testing.TB, documents string) {
	t.Helper()
	for decoder := yaml.NewDecoder(strings.NewReader(documents)); ; {
		var document yaml.Node
		if err := decoder.Decode(&document); errors.Is(err, io.EOF) {
			return
		} else if err != nil {
			t.Fatal(err)
		}
		c.apply(t, &document)
	}
}

func (c *Cluster) apply(t testing.TB, document *yaml.Node) {
	t.Helper()
	var object *struct {
		APIVersion string `yaml:"apiVersion"`
		Kind       string
		Metadata   struct{ Namespace, Name string }
		Items      []yaml.Node
	}
	if err := document.Decode(&object); err != nil {
		t.Fatal(err)
	}
	switch {
	case object == nil:
		// The document holds only comments.
	case object.Kind == "List":
		for i := range object.Items {
			c.apply(t, &object.Items[i])
		}
	default:
		body, err := yaml.Marshal(document)
		if err != nil {
			t.Fatal(err)
		}
		path := c.Path(t, Ref{object.APIVersion, object.Kind, object.Metadata.Namespace, object.Metadata.Name})
		c.Do(t, http.MethodPatch, path+"?fieldManager=kubetest&force=true", "application/apply-patch+yaml", string(body))
	}
}

// Get returns an object in JSON, if it exists.
func (c *Cluster) Get(t testing.TB, ref Ref) (object []byte, exists bool) {
	t.Helper()
	status, reply := c.Try(t, http.MethodGet, c.Path(t, ref), "", "")
	if status != http.StatusOK && status != http.StatusNotFound {
		t.Fatalf("getting %v: status %d: %s", ref, status, reply)
	}
	return reply, status == http.StatusOK
}

// Delete deletes an object, which must exist.
func (c *Cluster) Delete(t testing.TB, ref Ref) {
	t.Helper()
	c.Do(t, http.MethodDelete, c.Path(t, ref), "", "")
}

// PatchStatus merges status, in YAML or JSON, into that of an object. Apply leaves a status out.
func (c *Cluster) PatchStatus(t testing.TB, ref Ref, status string) {
	t.Helper()
	var fields map[string]any
	if err := yaml.Unmarshal([]byte(status), &fields); err != nil {
		t.Fatal(err)
	}
	c.Do(t, http.MethodPatch, c.Path(t, ref)+"/status", "application/merge-patch+json", `{"status":`+encode(t, fields)+`}`)
}

func encode[T any](t testing.TB, value T) string {
	t.Helper()
	text, err := json.Marshal(value)
	if err != nil {
		t.Fatal(err)
	}
	return string(text)
}

func decode[T any](t testing.TB, reply []byte, into *T) {
	t.Helper()
	if err := json.Unmarshal(reply, into); err != nil {
		t.Fatal(err)
	}
}

func await(t testing.TB, what string, holds func() bool) {
	t.Helper()
	for deadline := time.Now().Add(patience); !holds(); time.Sleep(pollInterval) {
		if time.Now().After(deadline) {
			t.Fatalf("gave up waiting until %s", what)
		}
	}
}
