#pragma once

#include <stdexcept>

namespace lockstep {

/// Base of everything that lockstep throws. A message says who objects, to which value, and the fix.
class Error : public std::runtime_error {
 public:
  using std::runtime_error::runtime_error;
};

/// An option, an argument or a restored state has a value that cannot work.
class OptionError : public Error {
 public:
  using Error::Error;
};

/// Calls came in an order that cannot work, such as a step with no update.
class UsageError : public Error {
 public:
  using Error::Error;
};

/// A file cannot be read or written, or does not hold what it should.
class FileError : public Error {
 public:
  using Error::Error;
};

/// The ranks cannot meet, lost each other, or disagree.
class GroupError : public Error {
 public:
  using Error::Error;
};

/// Training cannot go on because its numbers are no longer finite.
class NumericError : public Error {
 public:
  using Error::Error;
};

}  // namespace lockstep
