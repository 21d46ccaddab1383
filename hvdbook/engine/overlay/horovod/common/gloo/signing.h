// Signs a rank's requests to the job's store, as runner/http/_signing.py expects them.

#ifndef HOROVOD_GLOO_SIGNING_H
#define HOROVOD_GLOO_SIGNING_H

#include <algorithm>
#include <cstdlib>
#include <stdexcept>
#include <string>

#include "../logging.h"
#include "HTTPRequest.hpp"
#include "sha256.h"

namespace horovod {
namespace common {

inline std::string SignWithJobSecret(const std::string& message) {
  const char* secret = std::getenv("HOROVOD_STORE_SECRET");
  return sha256::Hex(sha256::Hmac(secret ? secret : "", message));
}

inline http::Response SendSigned(const std::string& url, const std::string& method,
                                 const std::string& body) {
  const std::string signature_header = "Horovod-Signature: ";
  const std::string path = url.substr(url.find('/', sizeof "http://"));
  const std::string digest = sha256::Hex(sha256::Digest(body));
  const std::string length = std::to_string(body.size());
  const std::string signature = SignWithJobSecret(method + " " + path + " " + length + " " + digest);
  const http::Response response = http::Request(url).send(
      method, body, {"Horovod-Digest: " + digest, signature_header + signature});

  if (response.status == 403) {
    LOG(ERROR) << "The job's store has refused this rank. HOROVOD_STORE_SECRET must reach it as "
                  "the launcher has set it.";
  }
  // Without a secret the launcher is a stock one, which signs nothing.
  if (method == "GET" && response.status == 200 && std::getenv("HOROVOD_STORE_SECRET")) {
    const std::string value(response.body.begin(), response.body.end());
    const std::string expected =
        signature_header + SignWithJobSecret(signature + " " + sha256::Hex(sha256::Digest(value)));
    if (std::count(response.headers.begin(), response.headers.end(), expected) == 0) {
      throw std::runtime_error("The store's answer lacks this job's signature.");
    }
  }
  return response;
}

} // namespace common
} // namespace horovod

#endif // HOROVOD_GLOO_SIGNING_H
