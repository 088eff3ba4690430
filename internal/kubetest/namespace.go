package kubetest

import (
	"crypto/rand"
	"encoding/base64"
	"fmt"
	"net/http"
	"os"
	"path/filepath"
	"strings"
	"testing"
)

// Namespace is one test's part of the cluster.
type Namespace struct {
	Name    string
	t       testing.TB
	cluster *Cluster
}

// Namespace creates a namespace with a name of its own.
func (c *Cluster) Namespace(t testing.TB) *Namespace {
	t.Helper()
	n := &Namespace{"test-" + strings.ToLower(rand.Text()[:10]), t, c}
	c.Apply(t, fmt.Sprintf("{apiVersion: v1, kind: Namespace, metadata: {name: %s}}", n.Name))
	return n
}

func (n *Namespace) apply(apiVersion, kind, name, fields string) {
	n.t.Helper()
	n.cluster.Apply(n.t, fmt.Sprintf("{apiVersion: %s, kind: %s, metadata: {namespace: %s, name: %q}, %s}", apiVersion, kind, n.Name, name, fields))
}

// PutSecret creates a Secret, or replaces its data.
func (n *Namespace) PutSecret(name string, data map[string][]byte) {
	n.t.Helper()
	n.apply("v1", "Secret", name, "data: "+encode(n.t, data))
}

// PutConfigMap creates a ConfigMap, or replaces its data.
func (n *Namespace) PutConfigMap(name string, data map[string]string) {
	n.t.Helper()
	n.apply("v1", "ConfigMap", name, "data: "+encode(n.t, data))
}

// Delete deletes an object of a core kind, such as Secret.
func (n *Namespace) Delete(kind, name string) {
	n.t.Helper()
	n.cluster.Delete(n.t, Ref{"v1", kind, n.Name, name})
}

// Account creates a service account, and returns its user name.
func (n *Namespace) Account(name string) (user string) {
	n.t.Helper()
	n.apply("v1", "ServiceAccount", name, "")
	return "system:serviceaccount:" + n.Name + ":" + name
}

// Token returns a token of one of the namespace's service accounts.
func (n *Namespace) Token(account string, audiences ...string) string {
	n.t.Helper()
	return n.cluster.Token(n.t, n.Name, account, audiences...)
}

const rbacV1 = "rbac.authorization.k8s.io/v1"

// Allow lets a user apply verbs to a core resource, such as secrets or serviceaccounts/token, in
// the namespace. Given names, it covers only those objects. It returns once that is in force.
func (n *Namespace) Allow(user string, verbs []string, resource string, names ...string) {
	n.t.Helper()
	role := strings.ToLower(rand.Text())
	n.apply(rbacV1, "Role", role, fmt.Sprintf(`rules: [{apiGroups: [""], resources: [%q], verbs: %s, resourceNames: %s}]`,
		resource, encode(n.t, verbs), encode(n.t, append([]string{}, names...))))
	n.apply(rbacV1, "RoleBinding", role, binding("Role", role, user))
	attributes := map[string]string{"namespace": n.Name, "verb": verbs[0]}
	attributes["resource"], attributes["subresource"], _ = strings.Cut(resource, "/")
	if len(names) > 0 {
		attributes["name"] = names[0]
	}
	n.cluster.awaitAllowed(n.t, user, attributes)
}

// AllowReviews lets a user create TokenReviews. It returns once that is in force.
func (c *Cluster) AllowReviews(t testing.TB, user string) {
	t.Helper()
	c.Apply(t, fmt.Sprintf("{apiVersion: %s, kind: ClusterRoleBinding, metadata: {name: %q}, %s}",
		rbacV1, strings.ToLower(rand.Text()), binding("ClusterRole", "system:auth-delegator", user)))
	c.awaitAllowed(t, user, map[string]string{"group": "authentication.k8s.io", "resource": "tokenreviews", "verb": "create"})
}

func binding(roleKind, role, user string) string {
	return fmt.Sprintf("roleRef: {apiGroup: rbac.authorization.k8s.io, kind: %s, name: %q}, subjects: [{kind: User, name: %q}]", roleKind, role, user)
}

func (c *Cluster) awaitAllowed(t testing.TB, user string, attributes map[string]string) {
	t.Helper()
	question := fmt.Sprintf(`{"spec": {"user": %q, "resourceAttributes": %s}}`, user, encode(t, attributes))
	await(t, "the role is in force", func() bool {
		var review struct{ Status struct{ Allowed bool } }
		decode(t, c.Do(t, http.MethodPost, "/apis/authorization.k8s.io/v1/subjectaccessreviews", "", question), &review)
		return review.Status.Allowed
	})
}

// Token returns a service account's token, good for an hour. Given no audience, it is for the API server.
func (c *Cluster) Token(t testing.TB, namespace, account string, audiences ...string) string {
	t.Helper()
	var request struct{ Status struct{ Token string } }
	decode(t, c.Do(t, http.MethodPost, "/api/v1/namespaces/"+namespace+"/serviceaccounts/"+account+"/token", "",
		`{"spec": {"audiences": `+encode(t, audiences)+`}}`), &request)
	return request.Status.Token
}

// Kubeconfig writes a kubeconfig file for the holder of token, and returns its path. The namespace may be empty.
func (c *Cluster) Kubeconfig(t testing.TB, token, namespace string) string {
	t.Helper()
	path := filepath.Join(t.TempDir(), "kubeconfig")
	content := fmt.Appendf(nil, `apiVersion: v1
kind: Config
current-context: test
contexts: [{name: test, context: {cluster: test, user: test, namespace: %q}}]
clusters: [{name: test, cluster: {server: %q, certificate-authority-data: %q}}]
users: [{name: test, user: {token: %q}}]
`, namespace, c.URL, base64.StdEncoding.EncodeToString(c.CA.PEM()), token)
	if err := os.WriteFile(path, content, 0o600); err != nil {
		t.Fatal(err)
	}
	return path
}
