package kubernetes

import (
	"bytes"
	"fmt"
	"slices"
	"testing"
	"time"

	"google.golang.org/protobuf/proto"

	"github.com/sendling/sendling/internal/devca"
	"github.com/sendling/sendling/internal/source"
	"github.com/sendling/sendling/internal/source/sourcetest"
)

func TestAKeyIsFollowedThroughItsLife(t *testing.T) {
	f := newFixture(t)
	f.Allow(f.user, listAndWatch, "secrets", "billing")
	feed := f.run("kubernetes_secret", "name: billing, key: token")
	wantError(t, sourcetest.Lack(t, feed), "there is no Secret "+f.Name+"/billing")
	f.putToken("one\n")
	awaitText(t, feed, "one")
	f.putToken("two")
	awaitText(t, feed, "two")
	f.PutSecret("billing", map[string][]byte{"other": []byte("x")})
	wantError(t, sourcetest.Lack(t, feed), "Secret "+f.Name+`/billing has no key "token"`)
	f.putToken("three")
	awaitText(t, feed, "three")
	f.Delete("Secret", "billing")
	wantError(t, sourcetest.Lack(t, feed), "there is no Secret")
}

func TestConfigMapKeysInAnotherNamespace(t *testing.T) {
	f := newFixture(t)
	other := f.cluster.Namespace(t)
	other.Allow(f.user, listAndWatch, "configmaps")
	f.cluster.Apply(t, fmt.Sprintf("{apiVersion: v1, kind: ConfigMap, metadata: {name: c, namespace: %s}, data: {a: b25l}, binaryData: {b: b25l}}", other.Name))
	awaitText(t, f.run("kubernetes_configmap", "key: a, name: "+other.Name+"/c"), "b25l")
	awaitText(t, f.run("kubernetes_configmap", "key: b, name: "+other.Name+"/c"), "one")
}

func TestARefusalNamesTheVerbs(t *testing.T) {
	f := newFixture(t)
	f.putToken("one")
	feed := f.run("kubernetes_secret", "name: billing, key: token")
	wantError(t, sourcetest.Lack(t, feed), "403", f.user, `the verbs list and watch on secrets for "billing" in namespace "`+f.Name)
	f.Allow(f.user, []string{"list"}, "secrets")
	awaitFailure(t, feed, awaitText(t, feed, "one"), "cannot watch")
	f.Allow(f.user, []string{"watch"}, "secrets")
	eventually(t, "the failure is over", func() bool { return feed.Status().Err == nil })
}

func TestCertificateKeepsItsLastGoodPair(t *testing.T) {
	f := newFixture(t)
	f.Allow(f.user, listAndWatch, "secrets")
	ca := must(devca.New("ca"))(t)
	one, two := must(ca.Issue(devca.Subject{CommonName: "one"}))(t), must(ca.Issue(devca.Subject{CommonName: "two"}))(t)
	expired := must(ca.Issue(devca.Subject{NotAfter: time.Now().Add(-time.Minute)}))(t)
	put := func(chain, key []byte) { f.PutSecret("web", map[string][]byte{"tls.crt": chain, "tls.key": key}) }
	put(one.CertPEM, one.KeyPEM)
	feed := f.run("kubernetes_tls", `name: "kubernetes://web"`)
	first := sourcetest.Next(t, feed, nil)

	put(two.CertPEM, one.KeyPEM)
	awaitFailure(t, feed, first, "keys tls.crt and tls.key")
	put(two.CertPEM, []byte{})
	awaitFailure(t, feed, first, "is empty")
	put(expired.CertPEM, expired.KeyPEM)
	awaitFailure(t, feed, first, "expired at")

	f.PutSecret("web", map[string][]byte{"tls.crt": one.CertPEM, "tls.key": one.KeyPEM, "cert": two.CertPEM, "key": two.KeyPEM})
	names := []string{first.Certificate().Leaf.Subject.CommonName, sourcetest.Next(t, feed, first).Certificate().Leaf.Subject.CommonName}
	if !slices.Equal(names, []string{"one", "two"}) {
		t.Errorf("the certificates were %q", names)
	}
	f.PutSecret("web", map[string][]byte{"tls.crt": one.CertPEM})
	wantError(t, sourcetest.Lack(t, feed), "has neither the keys tls.crt and tls.key")
}

func TestBundleFallsBackToTheSecretWithoutTheSuffix(t *testing.T) {
	f := newFixture(t)
	f.Allow(f.user, listAndWatch, "secrets", "web", "web-cacert")
	plain, suffixed := must(devca.New("plain"))(t), must(devca.New("suffixed"))(t)
	feed := f.run("kubernetes_tls", `name: "kubernetes://web-cacert"`)
	wantError(t, sourcetest.Lack(t, feed), "/web-cacert or "+f.Name+"/web")

	f.PutSecret("web", map[string][]byte{"ca.crt": plain.PEM()})
	value := awaitRoot(t, feed, plain)
	f.PutSecret("web-cacert", map[string][]byte{"cacert": []byte("junk")})
	awaitFailure(t, feed, value, "web-cacert, key cacert")
	f.PutSecret("web-cacert", map[string][]byte{"cacert": suffixed.PEM(), "ca.crt": plain.PEM()})
	awaitRoot(t, feed, suffixed)
	f.Delete("Secret", "web-cacert")
	value = awaitRoot(t, feed, plain)

	// What came from a deleted Secret is not kept for want of a good successor.
	f.PutSecret("web", map[string][]byte{"ca.crt": []byte("junk")})
	awaitFailure(t, feed, value, "web, key ca.crt")
	f.PutSecret("web-cacert", map[string][]byte{"cacert": suffixed.PEM()})
	awaitRoot(t, feed, suffixed)
	f.Delete("Secret", "web-cacert")
	wantError(t, sourcetest.Lack(t, feed), "web, key ca.crt")
}

func TestBundleWhenOneOfItsSecretsIsForbidden(t *testing.T) {
	f := newFixture(t)
	ca := must(devca.New("ca"))(t)
	f.Allow(f.user, listAndWatch, "secrets", "a", "b-cacert")
	f.PutSecret("a", map[string][]byte{"ca.crt": ca.PEM()})
	f.PutSecret("b-cacert", map[string][]byte{"ca.crt": ca.PEM()})
	wantError(t, sourcetest.Lack(t, f.run("kubernetes_tls", `name: "kubernetes://a-cacert"`)), `secrets for "a-cacert"`)

	feed := f.run("kubernetes_tls", `name: "kubernetes://b-cacert"`)
	awaitRoot(t, feed, ca)
	if err := feed.Status().Err; err != nil {
		t.Errorf("a Secret that is not needed causes %v", err)
	}
	f.Delete("Secret", "b-cacert")
	wantError(t, sourcetest.Lack(t, feed), `secrets for "b"`)
}

func TestBundleHoldsRootsAndRevocationsAndNothingElse(t *testing.T) {
	f := newFixture(t)
	f.Allow(f.user, listAndWatch, "secrets")
	f.Allow(f.user, listAndWatch, "configmaps")
	ca := must(devca.New("ca"))(t)
	leaf, crl := must(ca.Issue(devca.Subject{}))(t), must(ca.Revoke())(t)
	roots, lists := slices.Concat(leaf.KeyPEM, ca.PEM(), leaf.KeyPEM), slices.Concat(leaf.CertPEM, crl, leaf.KeyPEM)
	f.PutSecret("web", map[string][]byte{"ca.crt": roots, "ca.crl": lists, "tls.crt": leaf.CertPEM, "tls.key": leaf.KeyPEM})
	f.PutConfigMap("web", map[string]string{"ca.crt": string(roots), "ca.crl": string(lists)})

	var feed *source.Feed
	var value *source.Value
	for _, name := range []string{"kubernetes://web-cacert", "configmap://" + f.Name + "/web-cacert", "configmap://" + f.Name + "/web"} {
		feed = f.run("kubernetes_tls", fmt.Sprintf("name: %q", name))
		value = awaitRoot(t, feed, ca)
		sent := value.Secret(name)
		if bytes.Contains(must(proto.Marshal(sent))(t), []byte("PRIVATE")) || !bytes.Equal(sent.GetValidationContext().GetCrl().GetInlineBytes(), crl) {
			t.Errorf("%s gives %v", name, sent)
		}
	}
	f.PutConfigMap("web", map[string]string{"ca.crt": string(roots), "ca.crl": string(crl[:len(crl)/2])})
	awaitFailure(t, feed, value, "does not hold revocation lists")
}
